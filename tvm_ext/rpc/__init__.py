"""Remote devices, over the server and tracker that TVM provides. docs/devices.md describes them."""
