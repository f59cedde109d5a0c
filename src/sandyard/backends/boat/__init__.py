"""The `boat` driver runs sandboxes as machines at boat.dev, through `boat-sdk`."""
