"""The machines that code is compiled for and runs on."""
