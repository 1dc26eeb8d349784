"""One file for each public function. It reads its options, and hands them on."""
