"""The work behind `fleetcheck ops`."""
