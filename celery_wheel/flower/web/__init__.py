"""What all pages and routes share: routing, guards, dialogs, templates and the script."""
