"""Tables, files and folders become typed columns, by one route."""
