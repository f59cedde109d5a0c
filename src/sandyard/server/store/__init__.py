"""Tables, migrations and queries. It holds no rule."""
