tools:
  - class_name: for_verl.Lookup
    config:
      type: native
      prefix: code
    tool_schema:
      type: function
      function:
        name: lookup
        description: Find a code.
        parameters:
          type: object
          properties:
            user: {type: string, description: Whose.}
          required: [user]
