"""Dynamo's guards in a form that means the same in any process."""
