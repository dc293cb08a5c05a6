"""The fleet as Ray sees it. Nothing else in the coordinator imports Ray."""
