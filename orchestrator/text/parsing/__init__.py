"""Reading thinking and tool calls out of an output. Each form is a row of `forms`, and one parser reads them all."""
