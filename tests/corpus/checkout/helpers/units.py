def in_thousands(rows):
    return rows / 1000
