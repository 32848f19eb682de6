"""The secret of the connection `partner`, and the forms that it takes."""

import html
import json
from base64 import b64encode
from urllib.parse import quote, quote_plus

SECRET = 'hunter2/+= "&sesame'
NAMED = {"env": "PARTNER_SECRET"}
BEARER = {"type": "bearer", "token": NAMED}
ECHO = " ".join([SECRET, quote(SECRET, safe=""), quote_plus(SECRET), html.escape(SECRET), json.dumps(SECRET)])


def basic(text):
    return f"Basic {b64encode(text.encode()).decode()}"
