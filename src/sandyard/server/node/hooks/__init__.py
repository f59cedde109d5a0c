"""The steps that set a sandbox up. `server/services.py` lists them in their order."""
