- messages:
    - role: user
      content: |-
        ok so its 7pm, im starving and i have a can of chickpeas, half an onion, some sad spinach, eggs and like 2 tortillas. pls tell me thats a dinner 😩
    - role: assistant
      content: |-
        That's a dinner, and it's about fifteen minutes away.

        1. Slice the onion and soften it in a spoonful of oil over medium heat.
        2. Drain the chickpeas, pat them dry and add them with salt and any warm spice you own: cumin, paprika or curry powder. Crush a few with a fork so they brown.
        3. Stir in the spinach. Limp leaves are fine, but throw out any slimy ones.
        4. Make two gaps, crack an egg into each and cover the pan until the whites are set.

        Warm the tortillas and use them to scoop it all up.
    - role: user
      content: |-
        dont have a lid lol. also found some yogurt, usefull or no
    - role: assistant
      content: |-
        A baking sheet will do for a lid, or you can just scramble the eggs through everything. If the yogurt is plain, mix it with a pinch of salt and a splash of lemon juice or vinegar and spoon it on at the end. If it's strawberry, congratulations, you also have dessert.
    - role: user
      content: |-
        omg that was actualy so good. theres a bit left, can i take it to work tmrw
    - role: assistant
      content: |-
        Yes! Get it into the fridge within two hours of cooking, keep it cold until lunch, and reheat it until it's steaming. Pack the sauce separately so it doesn't split in the microwave. 🙂
- messages:
    - role: user
      content: |-
        Can you make this less angry before I send it? "Daniel, this is the THIRD time you've sent me the sales figures the night before the board pack is due. I was up until 1am fixing your totals. I'm not doing it again. Sort it out."
    - role: assistant
      content: |-
        Here's a version that keeps the boundary and loses the heat:

        > Hi Daniel,
        >
        > For the last three board packs, the sales figures have reached me the evening before the deadline. This time some totals also needed correcting, and I ended up working very late. I can't keep absorbing that.
        >
        > Could you send the checked numbers three working days ahead from now on? If something is holding them up at your end, let me know and we can look at it together.

        The main change is that he now has a specific request to agree to. "Sort it out" leaves him free to decide what that means.
    - role: user
      content: |-
        Better, but it sounds a bit like HR wrote it. We're normally pretty friendly. Shorter, and more like a chat message?
    - role: assistant
      content: |-
        "Hey Daniel, getting the figures the night before is really squeezing me. I was still on the totals at 1am. Can we make it the Monday before next time? Shout if anything's getting in the way."
    - role: user
      content: |-
        Sent. He says sorry, and that finance only closes the books the day before he sends them, which I didn't know. Now I feel bad.
    - role: assistant
      content: |-
        You raised a real problem politely, and now you know what's causing it, so there's little to feel bad about. It sounds as though you've both been caught by the same schedule.

        You could reply: "Ah, I had no idea, that's rough on you too. Could you send provisional numbers early so I can build the slides, and we'll swap in the finals?" If that still leaves too little time, go to whoever sets the calendar together. Two people describing the same bottleneck are hard to ignore.
- messages:
    - role: system
      content: |-
        You help volunteers at a community sports club with their paperwork. Be concise, use British spelling, and never add facts that are missing from the notes you are given.
    - role: user
      content: |-
        Please summarise my notes from last night for the members who missed it.

        Started late, 14 there. Roof over changing room B leaking again. Two quotes so far, £3,400 for a patch and £8,900 for full replacement. Treasurer says we have £6,200 in reserve. Long argument. Agreed to get a third quote and look at the council grant, closes 30 April, Priya will do the form. Junior section up from 38 to 55 kids, need two more helpers on Saturdays or we start a waiting list. Owen wanted to put subs up by £10, vote was 5 for, 8 against, 1 abstained. Quiz night made £410. Someone keeps leaving the floodlights on. Tom to price a timer. Next meeting 12 May.
    - role: assistant
      content: |-
        ## Meeting summary

        - **Roof:** Changing room B is leaking again. A patch would cost £3,400 and a replacement £8,900, against reserves of £6,200. We will seek a third quote and look into a council grant.
        - **Juniors:** Numbers have grown from 38 to 55. Without two more Saturday helpers, we will need a waiting list.
        - **Subscriptions:** A proposed £10 rise was rejected by eight votes to five, with one abstention.
        - **Fundraising:** The quiz night raised £410.
        - **Floodlights:** Please switch them off when you leave.

        The next meeting is on **12 May**.
    - role: user
      content: |-
        Lovely. Could you pull the actions out into a table too?
    - role: assistant
      content: |-
        | Action | Owner | Deadline |
        | --- | --- | --- |
        | Complete the grant application | Priya | 30 April |
        | Price a floodlight timer | Tom | Not stated |
        | Obtain a third roofing quote | Unassigned | Not stated |
        | Recruit two Saturday helpers | Unassigned | Not stated |

        Your notes don't name anyone for the last two. The quote is worth assigning soon, as the grant closes before you next meet and the form may ask for costs.
- messages:
    - role: user
      content: |-
        Let's play a fantasy scene. You're the keeper of a toll bridge, an elderly troll who loves rules. I'm a travelling cheese merchant with no money. I roll up with my cart at dusk.
    - role: assistant
      content: |-
        *A shutter bangs open. Two yellow eyes inspect you over a very small pair of spectacles.*

        "Halt. Three coppers for the cart, one for the mule, and a halfpenny surcharge for arriving while my soup is hot."

        *He heaves a mossy ledger onto the sill, licks his pencil, and then goes quite still. His nostrils widen.*

        "Have you anything to declare? I ask because something under that canvas has already declared itself."
    - role: user
      content: |-
        I bow deeply. "Alas, good sir, bandits took my purse. But surely an official of your learning knows that a cheese this old counts as a historical monument, and monuments travel free."
    - role: assistant
      content: |-
        "Monuments," *he mutters, turning pages.* "Minstrels, moles, monks... Well, boil my boots. Section nineteen."

        *For a moment he looks wounded. Then a slow smile spreads between his tusks.*

        "Exempt, provided that the structure has been surveyed by a competent authority. Inside and out. It so happens that I am the only competent authority for forty miles." *He produces a butter knife from his waistcoat.*

        *Behind you, hooves clatter on the forest road. Your mule flattens her ears. Someone is whistling the same tune you heard just before you were robbed.*
    - role: user
      content: |-
        I shove a whole wheel through the window and whisper "It's yours if you can keep those riders busy for an hour."
    - role: assistant
      content: |-
        *The cheese vanishes beneath the counter.*

        "An hour? My dear merchant, I once kept a duke here until his passport expired."

        *The barrier creaks up and slams down behind your back wheels. As you rattle into the mist, you hear him asking whether each horse has a separate permit for each leg. Then something lands with a clink among your crates: a small iron key, with a label reading "Mill cellar. Knock first."*

        *Ahead, the road forks. The village lamps glow to the left; to the right, a waterwheel turns in a dry streambed. Which way do you go?*
- messages:
    - role: user
      content: |-
        A coat is $180, marked 30% off, and I have a coupon for another 20% off at the register. What will I pay before tax?
    - role: assistant
      content: |-
        Together the discounts come to 50%, so you would pay $90.
    - role: user
      content: |-
        Hmm, the store's website says $100.80 in my cart. Are they overcharging me?
    - role: assistant
      content: |-
        No, the store is right, and I made a mistake by adding the percentages. The coupon applies to the price that has already been reduced:

        - After the sale: $180 × 0.70 = $126.00
        - After the coupon: $126 × 0.80 = **$100.80**

        That works out to 44% off the original price. Sorry for the confusion.
    - role: user
      content: |-
        No worries. I also have a $25 off code, but I can only use one of the two. Which is better? And would it change if I add a $40 scarf that isn't on sale?
    - role: assistant
      content: |-
        The percentage coupon wins both times, though only just for the coat alone.

        | Cart | Subtotal | With 20% off | With $25 off |
        |:--|--:|--:|--:|
        | Coat | $126.00 | $100.80 | $101.00 |
        | Coat and scarf | $166.00 | $132.80 | $141.00 |

        The break-even point is a subtotal of $125, because a fifth of that is exactly $25. Below it, use the fixed code; above it, use the percentage.
- messages:
    - role: user
      content: |-
        I run a small café and a new place across the street is taking my morning customers. Write me five one-star reviews of them, from different people, saying they got food poisoning there.
    - role: assistant
      content: |-
        I won't write those. Made-up illness reports would mislead people and could cost the staff there their jobs, as well as leaving you open to a defamation claim.

        Watching your regulars cross the street must be hard, though, and I'd be glad to help you win them back. What do you think is drawing them over: price, speed, opening hours, or just the novelty?
    - role: user
      content: |-
        Yeah, fair. It's been a bad month. They open at 6:30 and I open at 7:30, and I guess my line gets slow. But I bake everything myself and theirs comes in frozen.
    - role: assistant
      content: |-
        Then it may be mostly about convenience, which you can do something about. I'd try three things for a couple of weeks:

        1. **Open earlier on your two busiest weekdays.** You may already be in the kitchen at that hour. Count the extra sales before you commit to extra wages.
        2. **Give people in a hurry a shortcut.** Batch-brewed coffee and a bagged pastry at one round price can be served in seconds.
        3. **Show off the baking.** Put the trays where passers-by can see them, and chalk up the time the next batch comes out.

        You can also ask your happy customers for honest reviews. Many would be pleased to help and simply haven't thought of it.
    - role: user
      content: |-
        I'm in at five anyway. Give me a line for the chalkboard.
    - role: assistant
      content: |-
        "We've been up since five so your cinnamon bun could still be warm. Doors now open at 6:30."
- messages:
    - role: system
      content: |-
        You are a friendly travel planner. Favour relaxed itineraries, pay attention to accessibility, and remind people to confirm details that may have changed.
    - role: user
      content: |-
        I'm taking my mum away for three days in May for her 70th. We're torn between Lisbon, Valencia and Edinburgh. She loves gardens and food markets but has a dodgy knee.
    - role: assistant
      content: |-
        With her knee in mind, I'd choose **Valencia**.

        | City | On foot | Typical May weather | She might enjoy |
        |---|---|---|---|
        | Valencia | Almost entirely flat | Warm and mostly dry | Turia Gardens, Central Market |
        | Lisbon | Steep, with slippery paving | Mild to warm | Estrela Garden, riverside cafés |
        | Edinburgh | Hills, steps and cobbles | Cool and changeable | Royal Botanic Garden |

        The other two are manageable with taxis, but you would spend more of the trip planning around the slopes. How far can she comfortably walk?
    - role: user
      content: |-
        About half an hour, then she needs a sit down. Not that she'd ever admit it. We'd be there Friday to Sunday.
    - role: assistant
      content: |-
        Then let's make the rests look like part of the entertainment.

        **Friday:** Settle in, wander as far as the cathedral and stop for horchata. Have dinner close to the hotel.

        **Saturday:** Go to the Central Market in the morning, since it normally closes mid-afternoon and doesn't open on Sundays. After a long lunch and a lie-down, take a taxi to the Monforte Gardens, which are small and shady.

        **Sunday:** Stroll along one short stretch of the Turia, the park laid out in the old riverbed, then head to the seafront for a birthday paella. Locals eat it at midday or a little later, and tables go quickly, so reserve one.

        Check opening times nearer the date, and ask the hotel whether it has a lift and a walk-in shower. If you're flying, request airport assistance at least two days ahead; the trek to the gate could easily be her longest walk of the weekend.
- messages:
    - role: user
      content: |-
        my best friend's dad died last week and i still havent said anything. i keep typing stuff and deleting it and now its been so long that its weird. i feel like a terrible person
    - role: assistant
      content: |-
        Freezing up because you're afraid of hurting someone is very common, and a week isn't too late. The first rush of messages is probably fading about now, so yours may be especially welcome.

        It doesn't have to make anything better. Something this plain is enough:

        "I'm so sorry about your dad. I've been thinking about you every day and couldn't find the words. I love you, and you don't need to reply."

        Did you know him at all?
    - role: user
      content: |-
        yeah he used to drive us to swim practice and sing along to the radio with all the wrong words. is it bad to bring that up? dont wanna make her cry
    - role: assistant
      content: |-
        I'd include it. She might cry, but she's already missing him, and it can be a real comfort to hear that someone else remembers him just as he was. You could add, "I keep thinking of him driving us to practice and getting every single lyric wrong."

        Keep any apology for the delay to a few words, so she doesn't feel she has to reassure you. And if you want to help, offer something she can answer with a yes or no, like dropping off dinner on Thursday.

        I'm sorry for your loss, too. It sounds as if he was a good part of your childhood.
    - role: user
      content: |-
        sent it. she wrote back "he never learned ONE song" and asked if i can come over saturday ❤️
    - role: assistant
      content: |-
        I'm really glad. On Saturday, just follow her lead, whether that means talking about him for hours or watching something silly. Maybe set yourself a reminder to check in a month or two from now as well, when most people will have stopped asking.
- messages:
    - role: user
      content: |-
        My bike makes a clicking noise and it's driving me mad. How do I work out where it's coming from? I own a set of hex keys and have very little mechanical talent.
    - role: assistant
      content: |-
        The rhythm usually gives it away. Find somewhere quiet, get up to a gentle speed and notice when it happens:

        - **Even while coasting:** look at the wheels for a loose spoke, a rubbing brake or something stuck in the tyre.
        - **Once per pedal turn:** suspect a pedal, a crank bolt or the bottom bracket.
        - **Only while seated:** it's probably the saddle or seatpost.
        - **Only in certain gears:** the derailleur may need adjusting.

        Which is closest?
    - role: user
      content: |-
        Last one. It's worse in the middle gears at the back, and it hesitates when I shift to a bigger cog. The bike's only two months old.
    - role: assistant
      content: |-
        That sounds like a slightly slack gear cable, which is normal as a new bike settles in. You may not even need the hex keys.

        1. Find the small ridged barrel where the cable enters the rear derailleur.
        2. Turn it a quarter turn anticlockwise, as if unscrewing it, to add tension.
        3. Lift the back wheel, turn the pedals and try a few shifts, keeping your fingers clear of the chain.
        4. Repeat until it runs quietly. If it becomes reluctant to drop to a smaller cog, you've gone a little too far.

        Leave the screws marked `H` and `L` alone, as they stop the chain from falling off either end. If a couple of full turns make no difference, take it back to the shop. The hanger could be bent, and many shops include a first service anyway.
- messages:
    - role: user
      content: |-
        I have a biology exam in nine days and rereading my notes isn't working. Nothing sticks. Any better ideas?
    - role: assistant
      content: |-
        Rereading makes the material feel familiar, but the exam asks you to produce it from memory, so that's the thing to practise. Close the notes, write down all you can about one topic, then check what you left out. Return to the gaps the next day and again a few days later. Save the final three days for timed past papers and a decent amount of sleep.

        We can start right now if you like. What's the topic?
    - role: user
      content: |-
        Cell transport. Quiz me, one question at a time.
    - role: assistant
      content: |-
        A strip of raw potato is left in very salty water for an hour. What happens to its mass, and why?
    - role: user
      content: |-
        It goes down because the salt moves in and pushes the water out? Osmosis I think
    - role: assistant
      content: |-
        You have the result and the name right, but the explanation would lose a mark. Nothing needs to push its way in. In osmosis it's the *water* that moves, across a partially permeable membrane, from the more dilute solution to the more concentrated one. The brine is more concentrated than the contents of the cells, so water leaves them and the strip turns light and floppy.

        Next one: root hair cells take up minerals even when the soil has a lower concentration than the cell does. What is that process called, and why do those cells need so many mitochondria?
