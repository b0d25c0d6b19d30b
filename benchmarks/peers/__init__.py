"""What Outboard is compared with."""
