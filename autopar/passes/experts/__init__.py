"""Expert parallelism: passes that keep experts where they live, and send tokens to them."""
