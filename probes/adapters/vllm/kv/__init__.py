"""What follows a fault in the KV cache: who else holds its blocks, and how they are made safe."""
