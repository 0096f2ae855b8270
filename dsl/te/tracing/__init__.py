"""What ordinary Python means while a declaration runs. `patches` lists every change to TVM."""
