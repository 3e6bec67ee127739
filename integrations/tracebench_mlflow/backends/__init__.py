"""One interface over MLflow's stores: a database, a server or a folder."""
