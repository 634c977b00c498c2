"""Reads the reply that a judge was sent."""

import re


def judged_reply(request):
    return re.search(r"<(reply-\w+)>\n(.*)\n</\1>", request["messages"][1]["content"], re.DOTALL)[2]
