"""The driver `boat`: machines at boat.dev, through `boat-sdk`."""
