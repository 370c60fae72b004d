"""Makes checks outside any engine's step, and tells the program through its errors."""
