"""Numbers: what the codes and scales of each format mean. Nothing here knows a tensor name."""
