name: send_project_notification
version: 1.0.1
description: >
  Send a message to a project's team once a person has approved it, as in "tell the Atlas team that the
  review has moved". It goes to the webhook that the operator has set up, or else to the user's local
  outbox, and the result says which. Not for e-mail, or for a message to one person or address.
examples:
  - let the team know that the release is out
  - 通知项目组评审改到周四
owner: workplace-team
category: meetings
effects: once
approval: true
uses: [outbox]
input_schema:
  type: object
  properties:
    project: {type: string, minLength: 1, maxLength: 200, description: The project's name.}
    message: {type: string, minLength: 1, maxLength: 4000, description: Plain text.}
  required: [project, message]
output_schema:
  type: object
  properties:
    id: {type: string}
    delivered_to: {type: string, enum: [webhook, outbox], description: Nobody is told of what is in the outbox.}
  required: [id, delivered_to]
execute:
  runtime: python
  entry: run.py
  allowed_actions: [notification.send]
  optional_secrets: [PROJECT_WEBHOOK_URL]
