"""Holds the driver contract, the code that drivers share, and one module or folder for each driver."""
