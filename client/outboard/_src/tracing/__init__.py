"""Recording a Python function as a graph."""
