"""Running an engine over many records: a data set on one machine or on Ray, or the requests to a service."""
