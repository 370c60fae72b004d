"""Contains a fault: finds it, repairs it and ends its request. It knows nothing of causes."""
