- messages:
    - role: user
      content: |-
        We're moving house in three weeks and I haven't started. Two bedrooms, one cat, both of us working full time. Help?
    - role: assistant
      content: |-
        Three weeks is enough, provided you make the bookings now. Packing can expand into the evenings, but a van can't be conjured up on the day.

        **This week**
        - Get quotes from three removal firms and confirm one in writing.
        - Arrange broadband at the new place, as installation often has a waiting list.
        - Give away anything you'd resent carrying upstairs.

        **Next week**
        - Pack books, pictures and out-of-season clothes. Heavy things go in small boxes.
        - Tell your bank, employer and insurers, and set up mail forwarding.

        **Final week**
        - Eat your way through the freezer, then defrost it.
        - Fill one suitcase as though you were going away for the weekend, and add the kettle.
        - Photograph the meters and the empty rooms before handing back the keys.
    - role: user
      content: |-
        That feels doable. I'm mostly worried about the cat, she bolts when the doorbell goes.
    - role: assistant
      content: |-
        Leave her carrier out from today, with a familiar blanket and the occasional treat inside. On the morning itself, shut her in the bathroom with water and a litter tray before anyone arrives, and tape a note to the door. She should leave last and travel with you.

        At the other end, set up one quiet room and let her hide for as long as she likes. Keep her indoors for about three weeks, and update the address on her microchip before you go. Being off her food for an evening is normal, but ring the vet if she eats nothing for a whole day.
- messages:
    - role: system
      content: |-
        You are a career coach. Give candid, specific feedback and keep the conversation moving.
    - role: user
      content: |-
        I've got an interview on Thursday for an office manager job. I've only ever worked in restaurants and I'm scared they'll think I'm not qualified.
    - role: assistant
      content: |-
        They've read your application and still want to meet you, so the restaurant background hasn't put them off. Your task is to make the connection obvious. Rotas, suppliers, tight budgets and upset people are a large part of both jobs.

        Let's try a likely question: *tell me about a time you fixed something that wasn't working.* Answer as you would in the room.
    - role: user
      content: |-
        Um, we kept running out of stuff on weekends so we sort of made a spreadsheet and then it was better. Waste went down too, maybe a fifth.
    - role: assistant
      content: |-
        There's a good story in there, but you've hidden yourself behind "we" and buried the result. If the work was yours, try something like this:

        > We were regularly running out of ingredients at weekends. I built a spreadsheet to track what we used and changed our orders to match. The shortages eased, and waste fell by roughly twenty percent. I'd bring the same approach to your supplies and contracts.

        Check that figure if you can, and be ready to say how you persuaded colleagues to use the sheet. Then prepare two more examples, one about a disagreement and one about a mistake. Practise aloud from a few keywords; a memorised speech tends to collapse at the first interruption.
    - role: user
      content: |-
        And what should I ask them at the end?
    - role: assistant
      content: |-
        Try "What's been slipping while this position has been empty?" You'll learn what they really need, and it gives you one last opening to mention something similar you've handled. Finish by asking when they expect to decide, so you aren't staring at your phone all Friday.
- messages:
    - role: user
      content: |-
        my upstairs neighbour runs the washing machine at midnight and my whole bedroom shakes. never spoken to him. should i go straight to the landlord
    - role: assistant
      content: |-
        I'd try him first, unless you have a reason to feel unsafe. Vibration travels through floors in odd ways, and it may sound like a gentle hum from where he's standing. Pick a daytime moment when you're not freshly furious, and ask for one specific change, such as finishing the spin cycle by ten.
    - role: user
      content: |-
        i'm way too awkward to knock. can you do a note
    - role: assistant
      content: |-
        Sure, here's one to slip under the door:

        "Hi, I live just below you. Sorry to introduce myself by note! You probably can't tell from up there, but your washing machine shakes my bedroom when it spins, and it's been waking me up. Would you mind running it before 10 pm? If your hours make that tricky, let me know and we can work something out. And do say if you ever hear noise from my place. Thanks!"

        Sign it with your first name, since anonymous notes always read as angrier than intended. Give it a couple of weeks and jot down any late washes. If nothing changes, you can show the landlord both the dates and the fact that you asked nicely. It's also worth mentioning then that the machine might just need levelling.
- messages:
    - role: user
      content: |-
        I spilled olive oil on my favourite cotton shirt and there's still a dark patch after washing. Is it ruined?
    - role: assistant
      content: |-
        Probably not. Keep it out of the dryer for now, because heat makes grease much harder to shift.

        1. Lay it flat with a piece of cardboard behind the stain.
        2. Work a few drops of washing-up liquid into the patch with your fingertip.
        3. Leave it for half an hour, then rinse with warm water.
        4. Wash at the highest temperature the care label allows.
        5. Let it air-dry before judging, as damp fabric hides oil very well.

        If the shirt is a strong colour, test the soap on an inside seam first.
    - role: user
      content: |-
        Oops. It's already been through the dryer once. Should I use bleach?
    - role: assistant
      content: |-
        Skip the bleach: it does little against oil and could leave you with a pale spot as well as a greasy one. Rub in a liquid laundry detergent that lists lipase, an enzyme that breaks down fats, and soak the shirt in warm water for a few hours before washing again. Expect to need two or three rounds. As long as the mark is fainter each time, it's worth carrying on.
- messages:
    - role: user
      content: |-
        My daughter turns seven next month and wants a detective party. Eight kids, two hours, small house, not much money. Any ideas?
    - role: assistant
      content: |-
        Have someone steal the cake. It costs nothing, and every guest will care deeply about the outcome.

        | Time | Activity | What you need |
        |---|---|---|
        | 2:00 | Make badges with thumbprints | Card, washable ink |
        | 2:20 | Training: spot what vanished from the tray | Ten household objects |
        | 2:40 | Discover the crime and follow clues | Envelopes, a trail of crumbs |
        | 3:10 | Arrest the culprit, then eat | Sandwiches, recovered cake |
        | 3:40 | Musical statues until pickup | A playlist |

        Line up four stuffed animals as suspects and let the evidence clear them one by one. A paper footprint rules out the snake, a tuft of brown wool clears the polar bear, and so on. Give each child an envelope to open so that the fastest reader doesn't solve everything.
    - role: user
      content: |-
        She'll love that. One of her friends is really shy and gets overwhelmed by noise, though.
    - role: assistant
      content: |-
        Invite that friend to arrive ten minutes early, while the house is still calm, and ask the parents what usually helps. You could offer a job that doesn't involve speaking up, like looking after the evidence bag. Set up a corner with cushions and pencils where anyone can go to draw wanted posters, so taking a break still counts as playing.

        I'd also swap musical statues for sneaking past a sleeping guard, where the quietest detective wins. You get to be the guard, which means sitting down with your eyes closed at exactly the point you'll need to.
- messages:
    - role: user
      content: |-
        Four of us rented a cottage for three nights, 660 total, and I paid. One friend left after two nights and now the group chat has gone weird about who owes what.
    - role: assistant
      content: |-
        It mostly comes down to when the early departure was decided.

        - **Known before booking:** splitting by nights stayed is reasonable. Between you there were eleven, at 60 each, so your friend pays 120 and everyone else pays 180.
        - **Decided afterwards:** an even 165 each is the usual expectation, because you all agreed to the price on that basis.

        Either way, the difference is only 15 apiece for those who stayed. Do you know why they went home?
    - role: user
      content: |-
        Her dad was taken into hospital. He's okay now. She's offered to pay the full share but it feels wrong, and one of the others is pretty broke.
    - role: assistant
      content: |-
        Then the silence may be embarrassment all round. One person doesn't want to seem to be asking for a discount, and another can't comfortably offer one. I'd accept what she has proposed and avoid putting it to a vote, where your hard-up friend would have to choose between overspending and looking mean.

        You could write: "So glad your dad's on the mend. Let's stick with 165 each as planned, and no rush from anyone." If you can afford to wait, message the other friend privately to say that paying in instalments is fine.

        Should you still want to make up for the night she missed, have her round for dinner. After the week she's had, she may value that more than the refund.
