"""The backend contract, and one module or folder for each driver."""
