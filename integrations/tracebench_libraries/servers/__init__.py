"""One instrumentor for each web server whose way of ending would lose decisions."""
