def code(response):
    """Return the HTTP status and the `code` of an error."""
    return response.status_code, response.json()["error"]["code"]
