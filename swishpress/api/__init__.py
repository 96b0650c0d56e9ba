"""The public contract: options, errors, the report's schema, and the upgrade of old reports."""
