"""What a task owns: its loss, its scores, and how labels follow an augmentation."""
