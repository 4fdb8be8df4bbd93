"""What the strategy for the Trainer shares with this one. As in Lightning, the Trainer's side builds on Fabric's."""
