# Three run at once. The turns also make sense without tools, for a model whose template has none.
probes:
  - name: fix-a-bug
    depth: standard
    turns:
      - Our shop's totals are too low. The function total_price is near line 3340 of billing.py. What could be wrong?
      - Please correct it, and make sure that the tests pass.
      - Write a one-line commit message for that change.
    tools:
      - &read_file
        name: read_file
        description: Reads up to 40 lines of a file.
        parameters:
          type: object
          properties:
            path: {type: string}
            start_line: {type: integer}
            end_line: {type: integer}
          required: [path]
      - name: replace_line
        description: Replaces one line of a file.
        parameters:
          type: object
          properties:
            path: {type: string}
            line: {type: integer}
            text: {type: string}
          required: [path, line, text]
        results: The line was replaced.
      - name: run_tests
        description: Runs the project's tests.
        results: 14 passed in 0.31 s
  # What it asks for is not in the file, which is where agents read the same lines again and again.
  - name: look-for-nothing
    depth: standard
    turns:
      - I think billing.py handles refunds somewhere between lines 3335 and 3450. Does it?
      - If it does not, what should a refund function check first?
      - Name one test that I should write for it.
    tools:
      - *read_file
      - name: search
        description: Finds the lines of the project that match a pattern.
        parameters:
          type: object
          properties:
            pattern: {type: string}
          required: [pattern]
        results: No line matches.
  - name: plan-a-trip
    depth: standard
    turns:
      - I will be in Lisbon on Saturday. Should I bring a raincoat?
      - Now I need a train from there to Porto on Sunday morning.
      - Thank you. What is one dish that I should try in Porto?
    tools:
      - name: get_forecast
        description: Gives the weather forecast for a city.
        parameters:
          type: object
          properties:
            city: {type: string}
            day: {type: string}
          required: [city]
        results:
          - '{"error": "The service is busy. Try once more."}'
          - '{"sky": "showers", "high_c": 17, "chance_of_rain": 0.8}'
      - name: find_trains
        description: Lists trains between two cities.
        parameters:
          type: object
          properties:
            origin: {type: string}
            destination: {type: string}
            day: {type: string}
          required: [origin, destination]
        results: '[{"departs": "08:09", "arrives": "10:58"}, {"departs": "09:39", "arrives": "12:52"}]'
