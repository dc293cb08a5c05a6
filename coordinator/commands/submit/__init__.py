"""`fleetcheck submit`: an audit as a Ray job, on a cluster that has no fleetcheck."""
