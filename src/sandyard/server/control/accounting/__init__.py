"""Reads what tenants have used, and what is left of their quotas."""
