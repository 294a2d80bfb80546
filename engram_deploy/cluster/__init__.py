"""Running the server and the genome jobs on Ray."""
