- tools:
    - type: function
      function:
        name: get_forecast
        description: Get the weather forecast for a town on a given day.
        parameters:
          type: object
          properties:
            location: {type: string}
            date: {type: string, format: date}
          required: [location, date]
  messages:
    - role: user
      content: |-
        We want to walk up a fell near Keswick on either 14 or 15 June 2025. Which day looks better? We'll have two kids with us.
    - role: assistant
      content: |-
        I'll compare the two, starting with Saturday.
      tool_calls:
        - id: k7Rw2mQx9
          type: function
          function:
            name: get_forecast
            arguments: {location: "Keswick, UK", date: "2025-06-14"}
    - role: tool
      tool_call_id: k7Rw2mQx9
      name: get_forecast
      content: |-
        {"summary": "Heavy showers, thunder possible", "high_c": 15, "rain_chance": 0.85, "gust_kph": 58}
    - role: assistant
      content: ""
      tool_calls:
        - id: Zp4Hn8cLa
          type: function
          function:
            name: get_forecast
            arguments: {location: "Keswick, UK", date: "2025-06-15"}
    - role: tool
      tool_call_id: Zp4Hn8cLa
      name: get_forecast
      content: |-
        {"summary": "Sunny spells, clouding over after 15:00", "high_c": 19, "rain_chance": 0.2, "gust_kph": 21}
    - role: assistant
      content: |-
        Go on **Sunday the 15th**. It should reach 19 °C, with sunny spells and only a 20% chance of rain. Saturday brings heavy showers, strong gusts and possibly thunder, which is no weather for taking children onto high ground.

        Set off in the morning to get the views before the cloud arrives, and pack an extra layer each, as the top will be colder and windier than the town.
- tools:
    - type: function
      function:
        name: find_free_slots
        description: List times when the user and all attendees are free.
        parameters:
          type: object
          properties:
            attendees: {type: array, items: {type: string}}
            day: {type: string}
            minutes: {type: integer}
          required: [attendees, day, minutes]
    - type: function
      function:
        name: create_event
        description: Add a calendar event and send invitations.
        parameters:
          type: object
          properties:
            title: {type: string}
            start: {type: string}
            end: {type: string}
            attendees: {type: array, items: {type: string}}
          required: [title, start, end]
  messages:
    - role: system
      content: |-
        You manage the user's work calendar. Today is Monday, 6 October 2025. Confirm the time before inviting anyone.
    - role: user
      content: |-
        Find me 45 minutes with noor@example.com on Thursday to go over the packaging designs.
    - role: assistant
      content: ""
      tool_calls:
        - id: b3TyV60sE
          type: function
          function:
            name: find_free_slots
            arguments: {attendees: [noor@example.com], day: "2025-10-09", minutes: 45}
    - role: tool
      tool_call_id: b3TyV60sE
      name: find_free_slots
      content: |-
        {"slots": ["08:30-09:15", "13:00-13:45", "15:30-16:15"]}
    - role: assistant
      content: |-
        You're both free at 8:30 am, 1:00 pm and 3:30 pm. Which would you like?
    - role: user
      content: |-
        the late one, she does the school run in the mornings
    - role: assistant
      content: ""
      tool_calls:
        - id: Mf91dJuC5
          type: function
          function:
            name: create_event
            arguments:
              title: Packaging design review
              start: "2025-10-09T15:30:00"
              end: "2025-10-09T16:15:00"
              attendees: [noor@example.com]
    - role: tool
      tool_call_id: Mf91dJuC5
      name: create_event
      content: |-
        {"event_id": "evt_48213", "status": "created", "responses": {"noor@example.com": "pending"}}
    - role: assistant
      content: |-
        The review is booked for Thursday 9 October, from 3:30 to 4:15 pm. Noor has the invitation but hasn't responded yet.
- tools:
    - type: function
      function:
        name: run_sql
        description: Run a read-only PostgreSQL query against the shop database.
        parameters:
          type: object
          properties:
            query: {type: string}
          required: [query]
  messages:
    - role: user
      content: |-
        Which three product categories brought in the most money in the first quarter of 2025? It's all in the sales table. Leave out anything refunded.
    - role: assistant
      content: |-
        Let me check how that table is laid out.
      tool_calls:
        - id: q8XeN2vGt
          type: function
          function:
            name: run_sql
            arguments:
              query: SELECT column_name, data_type FROM information_schema.columns WHERE table_name = 'sales';
    - role: tool
      tool_call_id: q8XeN2vGt
      name: run_sql
      content: |-
        column_name,data_type
        id,bigint
        category,text
        quantity,integer
        unit_price_cents,integer
        sold_on,date
        refunded_on,date
    - role: assistant
      content: ""
      tool_calls:
        - id: D5oWr7Ky1
          type: function
          function:
            name: run_sql
            arguments:
              query: |-
                SELECT category, SUM(quantity) AS units,
                       ROUND(SUM(quantity * unit_price_cents) / 100.0, 2) AS revenue
                FROM sales
                WHERE sold_on >= '2025-01-01' AND sold_on < '2025-04-01'
                  AND refunded_on IS NULL
                GROUP BY category
                ORDER BY revenue DESC
                LIMIT 3;
    - role: tool
      tool_call_id: D5oWr7Ky1
      name: run_sql
      content: |-
        category,units,revenue
        Cookware,612,41870.50
        Knives,389,27435.00
        Table linen,1504,19296.75
    - role: assistant
      content: |-
        Cookware led the quarter by a wide margin.

        | Category | Units sold | Revenue |
        |---|--:|--:|
        | Cookware | 612 | 41,870.50 |
        | Knives | 389 | 27,435.00 |
        | Table linen | 1,504 | 19,296.75 |

        Table linen sold more units than the other two combined, but at a much lower average price. I excluded every sale with a refund date, even where the refund came after March, so these totals may be slightly below those in a report run at the time.
- tools:
    - type: function
      function:
        name: read_file
        description: Return the contents of a project file.
        parameters:
          type: object
          properties:
            path: {type: string}
          required: [path]
    - type: function
      function:
        name: edit_file
        description: Replace one exact occurrence of a string in a file.
        parameters:
          type: object
          properties:
            path: {type: string}
            old: {type: string}
            new: {type: string}
          required: [path, old, new]
    - type: function
      function:
        name: run_tests
        description: Run the test suite and report failures.
        parameters:
          type: object
          properties:
            directory: {type: string}
  messages:
    - role: system
      content: |-
        You are a coding agent. Read code before changing it, keep edits small, and test your work.
    - role: user
      content: |-
        The gallery never shows the last few photos. With 23 photos at 10 per page I only get two pages. I think it's in gallery/paging.py.
    - role: assistant
      content: ""
      tool_calls:
        - id: u2AjS9hB4
          type: function
          function:
            name: read_file
            arguments: {path: gallery/paging.py}
    - role: tool
      tool_call_id: u2AjS9hB4
      name: read_file
      content: |-
        def page_count(total: int, per_page: int) -> int:
            if per_page <= 0:
                raise ValueError("per_page must be positive")
            return max(1, total // per_page)


        def get_page(items, number, per_page=10):
            number = max(1, min(number, page_count(len(items), per_page)))
            start = (number - 1) * per_page
            return items[start:start + per_page]
    - role: assistant
      content: |-
        Floor division drops the final partial page: `23 // 10` is 2. The count needs to round up.
      tool_calls:
        - id: Lc6Fz3Pi8
          type: function
          function:
            name: edit_file
            arguments:
              path: gallery/paging.py
              old: return max(1, total // per_page)
              new: return max(1, (total + per_page - 1) // per_page)
    - role: tool
      tool_call_id: Lc6Fz3Pi8
      name: edit_file
      content: |-
        Replaced 1 occurrence at line 4.
    - role: assistant
      content: ""
      tool_calls:
        - id: w0GmY5tRn
          type: function
          function:
            name: run_tests
            arguments: {directory: tests}
    - role: tool
      tool_call_id: w0GmY5tRn
      name: run_tests
      content: |-
        tests/test_paging.py ......     [ 40%]
        tests/test_upload.py .........  [100%]
        15 passed in 0.62s
    - role: assistant
      content: |-
        `page_count` now rounds up, so 23 photos give three pages, with three photos on the last. Exact multiples and empty galleries behave as before.

        All 15 tests pass. I haven't added one for a partly filled page, and it would be worth doing so, since the suite doesn't seem to have caught this.
- tools:
    - type: function
      function:
        name: search
        description: Search the city's public information pages.
        parameters:
          type: object
          properties:
            query: {type: string}
            max_results: {type: integer, minimum: 1, maximum: 10}
          required: [query]
    - type: function
      function:
        name: open_page
        description: Fetch the text of a search result.
        parameters:
          type: object
          properties:
            url: {type: string}
          required: [url]
  messages:
    - role: user
      content: |-
        I've got six half-used tins of paint and a dead car battery in the shed. How do I get rid of them properly?
    - role: assistant
      content: ""
      tool_calls:
        - id: H4sKe1Ob7
          type: function
          function:
            name: search
            arguments: {query: household paint and car battery disposal, max_results: 3}
    - role: tool
      tool_call_id: H4sKe1Ob7
      name: search
      content: |-
        [{"title": "Hazardous waste drop-off", "url": "https://example.org/waste/hazardous", "snippet": "Residents can bring paint, solvents and batteries to..."}, {"title": "What goes in your blue bin", "url": "https://example.org/waste/recycling", "snippet": "Clean paper, card and cans only."}]
    - role: assistant
      content: |-
        The first result looks right. I'll read it for the hours and any limits.
      tool_calls:
        - id: n9VdI6xUq
          type: function
          function:
            name: open_page
            arguments: {url: "https://example.org/waste/hazardous"}
    - role: tool
      tool_call_id: n9VdI6xUq
      name: open_page
      content: |-
        The Quarry Lane depot accepts hazardous household waste on Wednesdays (12:00-18:00) and Saturdays (08:00-14:00). There is no charge for residents with proof of address. Limits per visit: 25 litres of paint, measured by container size, and two vehicle batteries. Containers must be sealed and labelled. Trade waste is not accepted.
    - role: assistant
      content: |-
        You can take both to the **Quarry Lane depot** for free, on Wednesdays from noon to 6 pm or Saturdays from 8 am to 2 pm. Bring proof of address, and make sure the tins are closed and labelled.

        One catch: the [city's guidance](https://example.org/waste/hazardous) allows 25 litres of paint per visit and counts the size of the tin, however much is left inside. Six 2.5-litre tins would be fine, but six 5-litre ones would mean two trips. Keep the battery upright on the way, as it contains acid.
- tools:
    - type: function
      function:
        name: convert_units
        description: Convert a value between two units of the same kind.
        parameters:
          type: object
          properties:
            value: {type: number}
            from_unit: {type: string}
            to_unit: {type: string}
          required: [value, from_unit, to_unit]
  messages:
    - role: user
      content: |-
        My aunt's brisket recipe calls for 4.5 lb of beef at 325°F. What's that in metric?
    - role: assistant
      content: ""
      tool_calls:
        - id: T1gQa8Ej3
          type: function
          function:
            name: convert_units
            arguments: {value: 4.5, from_unit: pound, to_unit: kilogram}
    - role: tool
      tool_call_id: T1gQa8Ej3
      name: convert_units
      content: |-
        2.04117
    - role: assistant
      content: ""
      tool_calls:
        - id: y5CpM0lZw
          type: function
          function:
            name: convert_units
            arguments: {value: 325, from_unit: fahrenheit, to_unit: celsius}
    - role: tool
      tool_call_id: y5CpM0lZw
      name: convert_units
      content: |-
        162.778
    - role: assistant
      content: |-
        Ask the butcher for about **2 kg**, and set the oven to **160 °C**, or 140 °C if it has a fan.
    - role: user
      content: |-
        Thanks! It also says "cook until fork tender", is that a setting?
    - role: assistant
      content: |-
        No, it's a test: the meat is ready when a fork slides into the thickest part and twists with hardly any resistance. Start checking after three hours. If it still feels tough, it usually needs longer, so cover it up and try again in half an hour.
- tools:
    - type: function
      function:
        name: set_thermostat
        description: Set the target temperature of a heating zone.
        parameters:
          type: object
          properties:
            zone: {type: string}
            celsius: {type: number}
          required: [zone, celsius]
    - type: function
      function:
        name: device_status
        description: Show the last known state of the devices in a zone.
        parameters:
          type: object
          properties:
            zone: {type: string}
          required: [zone]
  messages:
    - role: user
      content: |-
        its freezing in the study, put it up to 21 pls
    - role: assistant
      content: ""
      tool_calls:
        - id: R7iBf4Ws2
          type: function
          function:
            name: set_thermostat
            arguments: {zone: study, celsius: 21}
    - role: tool
      tool_call_id: R7iBf4Ws2
      name: set_thermostat
      content: |-
        {"error": {"code": "DEVICE_UNREACHABLE", "message": "Radiator valve did not respond within 10 seconds. Target unchanged."}}
    - role: assistant
      content: |-
        The radiator valve didn't answer. I'll see what it last reported.
      tool_calls:
        - id: e3NoX9Dk6
          type: function
          function:
            name: device_status
            arguments: {zone: study}
    - role: tool
      tool_call_id: e3NoX9Dk6
      name: device_status
      content: |-
        {"devices": [{"kind": "valve", "online": false, "last_seen_hours_ago": 19, "battery_percent": 2, "battery_type": "2xAA"}, {"kind": "sensor", "online": true, "temperature_c": 14.6}]}
    - role: assistant
      content: |-
        I couldn't turn the heating up. The valve went offline 19 hours ago with its batteries at 2%, and the room has dropped to 14.6 °C. Put in two fresh AA batteries, give it a minute to reconnect, and tell me when to try again.
    - role: user
      content: |-
        stole some from the tv remote, its whirring now
    - role: assistant
      content: ""
      tool_calls:
        - id: J8vLh2Ym0
          type: function
          function:
            name: set_thermostat
            arguments: {zone: study, celsius: 21}
    - role: tool
      tool_call_id: J8vLh2Ym0
      name: set_thermostat
      content: |-
        {"ok": true, "target_c": 21.0, "heating": true, "estimated_minutes": 55}
    - role: assistant
      content: |-
        That did it. The study is heating now and should reach 21 °C in a little under an hour.
- tools:
    - type: function
      function:
        name: find_trains
        description: Find departures between two stations.
        parameters:
          type: object
          properties:
            origin: {type: string}
            destination: {type: string}
            arrive_by: {type: string, description: Local date and time in ISO 8601 format.}
          required: [origin, destination, arrive_by]
    - type: function
      function:
        name: hold_seat
        description: Hold a seat for a short time without taking payment.
        parameters:
          type: object
          properties:
            train: {type: string}
            seat: {type: string, enum: [window, aisle, any]}
            bicycle: {type: boolean}
          required: [train]
  messages:
    - role: user
      content: |-
        I need to get from Vienna to Graz with my bike on 3 September 2025, arriving by noon. Hold a window seat on the cheapest direct train.
    - role: assistant
      content: ""
      tool_calls:
        - id: a6UtP3Gc9
          type: function
          function:
            name: find_trains
            arguments: {origin: Wien Hbf, destination: Graz Hbf, arrive_by: "2025-09-03T12:00"}
    - role: tool
      tool_call_id: a6UtP3Gc9
      name: find_trains
      content: |-
        {"results": [
          {"train": "551", "departs": "06:58", "arrives": "09:33", "changes": 0, "fare_eur": 19.9, "bike_spaces": 0},
          {"train": "553", "departs": "07:58", "arrives": "10:33", "changes": 0, "fare_eur": 27.4, "bike_spaces": 3},
          {"train": "555", "departs": "08:58", "arrives": "11:33", "changes": 0, "fare_eur": 34.6, "bike_spaces": 1}
        ]}
    - role: assistant
      content: |-
        The cheapest train has no room for bicycles, so I'll take the next one.
      tool_calls:
        - id: S2xEq7Fr4
          type: function
          function:
            name: hold_seat
            arguments: {train: "553", seat: window, bicycle: true}
    - role: tool
      tool_call_id: S2xEq7Fr4
      name: hold_seat
      content: |-
        {"reference": "QF7K2D", "coach": 21, "seat": 46, "bike_fee_eur": 5.5, "total_eur": 32.9, "expires_in_minutes": 20}
    - role: assistant
      content: |-
        I'm holding window seat 46 in coach 21, plus a bike space, on the **07:58**, which gets into Graz at 10:33. The total is **€32.90**, including €5.50 for the bike.

        Nothing has been charged yet. Pay within 20 minutes using reference `QF7K2D`, or the seat will be released.
