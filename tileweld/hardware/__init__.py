"""GPU properties and occupancy."""
