"""What reading runs on: settings, ranks, workers, retries and seeding."""
