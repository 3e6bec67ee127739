"""Steps: what a decision asks of the world. They are recorded as it runs, and answered from that record in a replay."""
