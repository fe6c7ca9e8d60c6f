- tools:
    - type: function
      function:
        name: track_parcel
        description: Get the latest scan and delivery estimate for a parcel.
        parameters:
          type: object
          properties:
            tracking_number: {type: string}
          required: [tracking_number]
    - type: function
      function:
        name: redirect_parcel
        description: Send an undelivered parcel to a pickup point.
        parameters:
          type: object
          properties:
            tracking_number: {type: string}
            point_id: {type: string}
          required: [tracking_number, point_id]
  messages:
    - role: user
      content: |-
        My boots were supposed to come yesterday. The tracking number is KD48207731.
    - role: assistant
      content: ""
      tool_calls:
        - id: q7Hn2Lx9B
          type: function
          function:
            name: track_parcel
            arguments:
              tracking_number: KD48207731
    - role: tool
      tool_call_id: q7Hn2Lx9B
      name: track_parcel
      content: |-
        {"status": "at_depot", "delay_reason": "road flooding", "eta": "Friday 09:00-13:00", "signature_required": true, "nearest_pickup": {"id": "PP-316", "name": "Canal Street Newsagent"}}
    - role: assistant
      content: |-
        Your boots were held up by flooded roads and are waiting at the depot. They're now due on Friday between 9 am and 1 pm, and someone will need to sign for them. If you won't be home, I can have them sent to Canal Street Newsagent instead.
    - role: user
      content: |-
        Yes please, I'm at work all Friday.
    - role: assistant
      content: ""
      tool_calls:
        - id: Zt4mW81cR
          type: function
          function:
            name: redirect_parcel
            arguments:
              tracking_number: KD48207731
              point_id: PP-316
    - role: tool
      tool_call_id: Zt4mW81cR
      name: redirect_parcel
      content: |-
        {"confirmed": true, "ready_from": "Saturday 10:00", "held_days": 7, "collection_code": "594028", "photo_id_required": true}
    - role: assistant
      content: |-
        That's arranged. You can pick them up from 10 am on Saturday, and the shop will hold them for a week. Bring photo ID and give the code **594028** at the counter.
- tools:
    - type: function
      function:
        name: list_loans
        description: List the items borrowed on a library card.
        parameters:
          type: object
          properties:
            card: {type: string}
          required: [card]
    - type: function
      function:
        name: renew_loan
        description: Extend one loan unless another reader has reserved it.
        parameters:
          type: object
          properties:
            loan_id: {type: integer}
          required: [loan_id]
  messages:
    - role: system
      content: |-
        You help members of a public library manage their accounts. Today is 12 March 2025.
    - role: user
      content: |-
        I'm away from this Saturday until the end of the month. Could you renew whatever would fall due? My card is B-20946.
    - role: assistant
      content: |-
        Let me see what you have out.
      tool_calls:
        - id: f3Kp6Vd0s
          type: function
          function:
            name: list_loans
            arguments:
              card: B-20946
    - role: tool
      tool_call_id: f3Kp6Vd0s
      name: list_loans
      content: |-
        [{"loan_id": 7712, "title": "Mosses of the Upland Valleys", "due": "2025-03-18", "holds": 0}, {"loan_id": 7758, "title": "The Quince Orchard Affair", "due": "2025-03-21", "holds": 3}]
    - role: assistant
      content: |-
        Both books are due while you're away. Nobody is waiting for the moss guide, so I'll extend that one.
      tool_calls:
        - id: M9ya5TgE2
          type: function
          function:
            name: renew_loan
            arguments:
              loan_id: 7712
    - role: tool
      tool_call_id: M9ya5TgE2
      name: renew_loan
      content: |-
        {"renewed": true, "due": "2025-04-08", "renewals_left": 1}
    - role: assistant
      content: |-
        *Mosses of the Upland Valleys* is now yours until 8 April, with one more renewal available after that.

        Unfortunately I can't extend *The Quince Orchard Affair*, because three other readers have reserved it. It's due on 21 March, so please drop it off before you leave. If you haven't reached the ending by then, you can ask at the desk to join the queue again.
- tools:
    - type: function
      function:
        name: get_tides
        description: Return high and low water in local time for a coastal location.
        parameters:
          type: object
          properties:
            location: {type: string}
            date: {type: string, format: date}
          required: [location, date]
  messages:
    - role: user
      content: |-
        When should I take the kids rock pooling at Skerrow Bay on 26 July 2025?
    - role: assistant
      content: ""
      tool_calls:
        - id: c8RjU2o5N
          type: function
          function:
            name: get_tides
            arguments:
              location: Skerrow Bay
              date: "2025-07-26"
    - role: tool
      tool_call_id: c8RjU2o5N
      name: get_tides
      content: |-
        {"high": [{"time": "07:05", "metres": 5.2}, {"time": "19:28", "metres": 5.4}], "low": [{"time": "00:52", "metres": 0.7}, {"time": "13:17", "metres": 0.6}], "spring_tide": true}
    - role: assistant
      content: |-
        Aim to be on the beach around noon. Low water is at 1:17 pm, and since it's a spring tide, the sea should uncover pools that normally stay hidden. Follow the water out and look under the seaweed for crabs, putting any stones back as you found them.

        Start heading in as soon as the tide turns. It rises nearly five metres by the evening and can fill gullies behind you before it reaches your feet. This table doesn't cover waves or wind, so check the forecast that morning too.
- tools:
    - type: function
      function:
        name: book_room
        description: Reserve a meeting room, or suggest alternatives if it is taken.
        parameters:
          type: object
          properties:
            room: {type: string}
            start: {type: string, description: Local date and time in ISO format.}
            minutes: {type: integer, minimum: 15}
          required: [room, start, minutes]
  messages:
    - role: user
      content: |-
        Book Juniper for an hour and a half at 2 pm on 6 October 2025. There'll be six of us, plus a client on video.
    - role: assistant
      content: ""
      tool_calls:
        - id: X1bw7Ae4k
          type: function
          function:
            name: book_room
            arguments:
              room: Juniper
              start: "2025-10-06T14:00"
              minutes: 90
    - role: tool
      tool_call_id: X1bw7Ae4k
      name: book_room
      content: |-
        {"error": "room_unavailable", "free_from": "15:30", "alternatives": [{"room": "Hazel", "seats": 6, "video": false}, {"room": "Rowan", "seats": 10, "video": true}]}
    - role: assistant
      content: |-
        Juniper is taken until 3:30. Of the two rooms free at your time, only Rowan has video equipment, and it seats ten. Shall I reserve that, or would you rather start later?
    - role: user
      content: |-
        Rowan's fine. Grab it fifteen minutes earlier so I can set up, same finish.
    - role: assistant
      content: ""
      tool_calls:
        - id: h6DsP3u8Y
          type: function
          function:
            name: book_room
            arguments:
              room: Rowan
              start: "2025-10-06T13:45"
              minutes: 105
    - role: tool
      tool_call_id: h6DsP3u8Y
      name: book_room
      content: |-
        {"booking": "RM-8841", "floor": 3, "video_link": "https://meet.example.com/rowan-8841"}
    - role: assistant
      content: |-
        You have Rowan, on the third floor, from 1:45 to 3:30 pm under reference RM-8841. Your client can join at https://meet.example.com/rowan-8841. I haven't sent any invitations, so remember to pass that link along.
- tools:
    - type: function
      function:
        name: energy_usage
        description: Break down household electricity use by circuit for the given months.
        parameters:
          type: object
          properties:
            months:
              type: array
              items: {type: string, description: Month as YYYY-MM.}
          required: [months]
  messages:
    - role: user
      content: |-
        Why was our electricity bill so much higher in November 2024 than in October? We heat with gas, so it can't be that.
    - role: assistant
      content: |-
        I'll compare the two months to see where the extra power went.
      tool_calls:
        - id: v5GiC0n7J
          type: function
          function:
            name: energy_usage
            arguments:
              months: ["2024-10", "2024-11"]
    - role: tool
      tool_call_id: v5GiC0n7J
      name: energy_usage
      content: |-
        {"unit": "kWh", "eur_per_kwh": 0.30, "2024-10": {"kitchen": 118, "lights": 32, "garage": 15, "other": 75}, "2024-11": {"kitchen": 121, "lights": 44, "garage": 195, "other": 80}}
    - role: assistant
      content: |-
        Nearly all of the increase came from the garage. Your total rose from 240 to 440 kWh, which added 60 euros to the bill, and that one circuit accounts for 54 euros of it. The lights used a little more as well, as you'd expect with darker evenings.

        The readings don't identify individual appliances, but the jump is equivalent to a 2 kW heater running three hours a day. Is there a frost heater or dehumidifier out there that switches itself on? A plug-in meter left on the likeliest suspect for a couple of days would settle it.
