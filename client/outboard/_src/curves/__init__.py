"""Jobs' histories as curves, to plot, to compare and to export."""
