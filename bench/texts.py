"""Requests for a real chat model, by how much of its answer it can find in them."""

STORY = (
    "The ferry left the harbour at six, before the fog had lifted. Marta stood at the rail with her brother's letter "
    "in her coat, and counted the buoys as they slid past. There were eleven of them between the town and the island, "
    "and she had known the number of each since she was a child. The captain, a slow and careful man, said that the "
    "crossing would take an hour longer than usual. Nobody on board complained. At the ninth buoy the engine stopped, "
    "and in the quiet they could all hear the bell of the island's church."
)
CODE = """def summarize(orders, limit):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        totals[order.customer] = totals.get(order.customer, 0) + order.amount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for customer, amount in ranked[:limit]:
        print(f"{customer}: {amount:.2f}")
    return len(ranked)
"""
LOG = """09:14:02 INFO the backup of the billing database started on the second replica
09:14:40 ERROR the upload of part 7 timed out after 30 seconds and will be tried again
09:15:11 INFO part 7 was uploaded to the archive in the northern region
09:16:55 ERROR the checksum of part 12 does not match the one in the manifest
09:17:03 ERROR the backup was stopped because the disk of the second replica is full
"""
REQUESTS = {
    "edit-prose": f'Copy this text exactly, but change the name "Marta" to "Ines".\n\n{STORY}',
    "edit-code": f"Here is a function:\n```python\n{CODE}```\nWrite the same function again, with the name `report`.",
    "extract": f"Here is a log:\n{LOG}\nCopy the lines of the log that contain ERROR.",
    "free-text": "Explain why the sea is salty.",
}
