"""Which files a plan becomes, and which bytes go where. Nothing here writes to the disk."""
