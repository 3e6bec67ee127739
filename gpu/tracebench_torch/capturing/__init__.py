"""Record the calls of torch models. It is not called `capture`, because that is the public function's name."""
