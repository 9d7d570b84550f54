"""The MCP server, which gives an agent the files of a workspace as tools."""
