"""The temporal codec: records of changed bytes, and chunks of records."""
