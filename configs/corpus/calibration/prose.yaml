- messages:
    - role: user
      content: |-
        Write a short personal essay on why it is worth mending things.
    - role: assistant
      content: |-
        My winter coat has three kinds of button. The horn ones came with it, the black one was found in a drawer, and the brass one, stamped with an anchor, was given to me by a woman on a train who could no longer bear to watch me holding my collar shut. By any sensible accounting I should have replaced the coat years ago. The evenings I have spent on its lining would have paid for two.

        So I will not pretend that mending is thrift. Its real reward is a kind of literacy. Until something breaks, we know only the side that was meant to be seen; open it up, and we find a record of other people's decisions. Here somebody doubled a seam because she knew where a shoulder would pull. There somebody saved half a penny on thread, confident of never being found out. After a few repairs, it becomes difficult to believe that objects simply appear in shops.

        There is a smug version of this argument, and I distrust it. Spare time is unevenly distributed, and my grandmother, who darned because she had to, regarded cheap socks as one of the triumphs of civilisation. She was right. Nobody should be obliged to keep everything going forever.

        Yet I notice that the habit spreads. Having learned that a rattle usually has a cause, and that the cause is often small, I am slower to give up on a draft, a committee or a friend. I ask where exactly the trouble is. Sometimes the cloth is rotten right through and will not hold a stitch. More often, it only needs a button.
- messages:
    - role: system
      content: |-
        You are a fiction writer who favours understatement and lets dialogue carry the scene.
    - role: user
      content: |-
        Two siblings are clearing out their late father's restaurant. Give me the moment they find something unexpected.
    - role: assistant
      content: |-
        The freezer had been off since Tuesday, and without its hum the kitchen seemed much larger. Inés was wrapping glasses. Her brother lay on the tiles with one arm under the counter.

        "There's a book taped up here," he said.

        "If it's the sauce, we're rich."

        It wasn't the sauce. It was a green ledger, swollen with steam, and every page held names and small sums. Tomás sat up and turned it toward the window.

        "These are tabs. Look, the barber. Both the schoolteachers. That man with the awful dog." He licked his thumb. "Nobody's paid since the cannery shut."

        "How much?"

        "You don't want to know."

        "I remortgaged my flat for that roof, Tomás. How much?"

        He told her. She finished the glass she was holding, tucked the newspaper into its mouth, and set it in the box with great care.

        "He said business was slow," she said. "I'd ring on a Friday, I could hardly hear him for the noise, and he'd say it was the radio."

        "We could write to them. Politely."

        "Is that why the church was so full?"

        "I thought they liked him."

        "Oh, I should think they adored him." She pulled the ledger over. Near the back, under a ruled line, she found her own name, and beside it the cost of the roof. He had been paying it down in pencil, ten and twenty at a time, and she remembered now the birthday cards, the notes pushed into her pocket at the bus stop, how cross she had always been.

        Outside, the van driver tapped his horn.

        "Keep or throw?" Tomás asked.

        "Give me a minute," she said. "I'm checking his arithmetic."
- messages:
    - role: user
      content: |-
        How did the Mali Empire become so wealthy, and how do historians know about it?
    - role: assistant
      content: |-
        Mali grew rich by standing between people who had gold and people who wanted it. From about 1235, when tradition says Sunjata Keita defeated the Sosso ruler at Kirina, its kings extended their authority along the upper and middle Niger. To the south and west lay the goldfields of Bure and Bambuk; to the north, camel caravans crossed the Sahara with salt, cloth and horses. The court generally left mining to local communities and collected tribute and tolls instead. Floodplain agriculture fed the towns, while enslaved people were both forced to work and sold across the desert.

        The empire's reputation abroad owes much to Mansa Musa, who passed through Cairo in 1324 on his pilgrimage to Mecca. His party spent so freely that Egyptians later recalled a fall in the value of gold. Modern attempts to express his fortune in dollars, however, are little more than guesses.

        The evidence is of three kinds. Arabic writers supply dates and descriptions: al-Umari questioned people who had met Musa, Ibn Battuta visited in 1352–53, and Ibn Khaldun recorded a succession of kings. Mande oral historians preserve the founding epic, though each performance also speaks to its own audience. Finally, archaeology reveals settlements, crafts and imported goods that neither tradition mentions.
    - role: user
      content: |-
        And why did it decline?
    - role: assistant
      content: |-
        Gradually, and for several reasons. Disputed successions weakened the centre, Tuareg forces took Timbuktu in the 1430s, and Songhai, based at Gao, subsequently absorbed the great river markets. Atlantic commerce also gave western provinces an income of their own. A much smaller Mali survived into the seventeenth century.
- messages:
    - role: user
      content: |-
        my kid asked how water gets to the top of a tall tree if there's no pump in it and I had no idea. what's the answer?
    - role: assistant
      content: |-
        The water is pulled from above, and sunshine does the work.

        Leaves have microscopic pores, called stomata, which open to admit carbon dioxide for photosynthesis. While they are open, moisture escapes. As it evaporates from the damp cell walls inside the leaf, the remaining water retreats into extremely narrow gaps, where surface tension tugs on the liquid behind it. Because water molecules cling to one another through hydrogen bonds, that tug travels down an unbroken thread all the way to the roots. Botanists call this the **cohesion-tension mechanism**.

        The plumbing is the xylem, a tissue whose conducting cells are dead, hollow and stiffened with lignin. They need to be strong, since the sap is under negative pressure. An ordinary suction pump can lift water only about 10 metres at sea level, whereas a coast redwood raises it more than 100. The arrangement has a weakness: during a drought, air can be drawn into a conduit and break the thread. If too many are blocked, branches die back.

        You can watch it happen at home. Stand a leafy celery stalk in a glass of water with blue food colouring, and put a stalk stripped of its leaves beside it. After a few hours, slice both and compare how far the dots of colour have climbed. Ask your child to predict the winner first!
- messages:
    - role: system
      content: |-
        You explain medical topics to patients in clear language. Say when something needs a clinician's attention.
    - role: user
      content: |-
        My results show haemoglobin 10.4 g/dL, MCV 74 fL and ferritin 8 ng/mL. I'm 38, female, and tired all the time. What does this mean?
    - role: assistant
      content: |-
        Together, those results point strongly to **iron-deficiency anaemia**, which is common and usually very treatable.

        - **Haemoglobin** carries oxygen in your blood. Yours is below the usual lower limit of 12 g/dL for women who are not pregnant.
        - **MCV** is the average size of your red cells. Under about 80 fL, they are described as microcytic, meaning small.
        - **Ferritin** reflects stored iron. A value of 8 indicates that your reserves are depleted.

        That could well explain the fatigue, as well as any headaches, restless legs or breathlessness on stairs. Your doctor will want to establish why it happened. Heavy periods are the most frequent cause at your age; others include recent pregnancy, a diet low in iron, coeliac disease, and slow bleeding from the stomach or bowel. Mention it if you regularly take ibuprofen, aspirin or a medicine that suppresses acid.

        Treatment is typically a tablet such as ferrous sulfate, taken daily or on alternate days. Tea, coffee and calcium reduce absorption, so leave a gap of a couple of hours. Nausea and constipation are common, and an infusion is an option if tablets don't suit you. Expect a repeat blood count within about four weeks, and to continue for roughly three months after it returns to normal. Store the tablets away from children, for whom an overdose is dangerous.

        Seek urgent care for chest pain, fainting, breathlessness at rest, vomiting blood, or sticky, tar-like stools.
- messages:
    - role: user
      content: |-
        Draft a termination clause for a commercial cleaning contract. Either side should be able to leave on notice, or sooner for a serious breach.
    - role: assistant
      content: |-
        **12. Termination**

        12.1 After the Initial Term, either Party may terminate this Agreement without cause by giving not less than sixty (60) days' written notice.

        12.2 Either Party may terminate with immediate effect by written notice if the other (a) commits a material breach which is incapable of remedy; (b) fails to remedy any other material breach within fourteen (14) days of being required in writing to do so; or (c) to the extent that applicable law permits such termination, becomes insolvent or ceases to trade.

        12.3 Upon termination, the Contractor shall promptly return all keys and access cards and remove its equipment from the Premises. The Client shall pay for Services properly performed up to and including the termination date.

        12.4 Termination is without prejudice to accrued rights. Clauses 8 (Confidentiality) and 10 (Indemnity) shall survive it.

        Have a local lawyer review the draft, particularly as some jurisdictions transfer employees automatically when a service changes hands.
    - role: user
      content: |-
        Thanks. Now a brief memo to our finance director recommending the new supplier: $7,400 a month instead of $8,250, with a $1,700 setup fee.
    - role: assistant
      content: |-
        **To:** Finance Director
        **Subject:** Approval to change cleaning supplier

        I recommend accepting the new bid. It lowers our monthly expenditure by $850, or 10.3%, and recovers the setup fee in two months. Net savings would be $8,500 in the first year and $10,200 annually thereafter, assuming unchanged rates.

        The principal risk is a dip in quality during the handover. Facilities would therefore inspect weekly throughout the first quarter. With your approval, we will verify references and insurance before serving notice on the incumbent.
- messages:
    - role: user
      content: |-
        For a journalism class, write a news report about a fictional town council voting to make buses free. Invent the names and figures.
    - role: assistant
      content: |-
        **Harrow Bend to scrap bus fares in 18-month trial**

        HARROW BEND — Passengers will ride all six city bus routes for free beginning March 1, after council members narrowly approved a pilot program late Monday despite warnings about its cost.

        The 5-4 vote followed nearly four hours of public comment. Officials expect to forgo $930,000 in fares over the trial, with two-thirds covered by a state grant and the remainder by higher downtown parking charges.

        "We are about to spend a fortune replacing fare boxes that jam whenever it rains," said Mayor Odile Varnham, who cast the deciding vote. "I would rather spend it moving people."

        Opponents argued that unreliable service, rather than price, keeps residents in their cars. According to a staff report, one in five buses ran more than 10 minutes late last year, and weekday ridership remains 22% below its peak.

        "A free bus that doesn't show up is no bargain," Councilman Idris Pellowe said.

        The drivers' union offered qualified support, saying the change would end arguments at the door but could worsen crowding on the hospital line. The merchants' association did not respond to a request for comment.

        Waiting outside the library Tuesday morning, one nursing student said she would save about $45 a month. "That's my phone bill," she said. "Now ask them about Sundays."

        An independent review is due before the council in November.
- messages:
    - role: user
      content: |-
        Could I have a poem about a laundromat late at night? Unrhymed, please.
    - role: assistant
      content: |-
        **Last Load**

        Past eleven, only the dryers are talking.
        A zipper makes its one remark
        over and over against the drum.

        The cook from the noodle place has fallen asleep
        beneath a notice about unattended belongings,
        his burned hands open on his knees.

        We are strangers, but I know his towels.
        He knows I own a yellow dress
        and have lately stopped washing anyone's shirts.

        Rain loosens the traffic lights
        and spreads them down the avenue.
        On the sill, a child's mitten waits out another spring.

        When my sheets are done, he wakes,
        sees me struggling with all that weather,
        and takes two corners without a word.

        We step apart. We pull it straight.
        We walk toward each other, arms raised,
        and he hands me the warm half of the night.
    - role: user
      content: |-
        Why "weather" in the fifth stanza?
    - role: assistant
      content: |-
        A sheet shaken out by one person billows like a cloud, so the word is partly visual. It also brings the rain indoors and hints that the speaker is wrestling with something larger than laundry. Naming the loneliness outright would have made the stranger's gesture feel like a rescue; this way it can remain a small courtesy.
- messages:
    - role: user
      content: |-
        I've got red lentils, a few carrots and a lemon. Dinner for four in under an hour?
    - role: assistant
      content: |-
        ## Lentil and carrot soup with sizzled cumin

        Serves 4; takes about 40 minutes.

        **Ingredients**

        - 4 tbsp olive oil
        - 1 large onion, chopped
        - 3 carrots, coarsely grated
        - 3 garlic cloves, crushed
        - 1 tbsp tomato paste
        - 300 g (1½ cups) red lentils, rinsed
        - 1.5 litres vegetable stock
        - 2 tsp cumin seeds
        - ½ tsp chilli flakes
        - 1 lemon, plus salt and pepper

        **Method**

        1. Warm half the oil in a heavy saucepan over medium heat. Soften the onion and carrots with a pinch of salt for 8 minutes.
        2. Stir in the garlic and tomato paste, and fry until the paste darkens to brick red.
        3. Add the lentils and stock. Bring to the boil, skim off any foam, then simmer, partly covered, for 20 minutes. Scrape the bottom occasionally so nothing catches.
        4. Whisk vigorously for a rustic texture, or blend until velvety. Squeeze in half the lemon, taste and season.
        5. Heat the remaining oil in a small skillet. Toast the cumin for 30 seconds, take it off the heat and add the chilli.
        6. Ladle into bowls, spoon the fragrant oil on top, and serve with lemon wedges and flatbread.

        Leftovers keep for three days in the fridge. They thicken overnight, so loosen them with a splash of water when reheating.
- messages:
    - role: user
      content: |-
        A colleague says that languages are decaying because young people misuse words. Is there anything to that?
    - role: assistant
      content: |-
        Languages certainly change, but linguists have found no sign that they wear out. Many of the meanings your colleague would defend began as departures from older ones. *Nice* once meant foolish, *meat* was food of any sort, and a *deer* could be almost any animal, as its German cousin *Tier* still can. An apron used to be "a napron" until listeners divided the phrase in the wrong place. French, Spanish and Italian all descend from the everyday Latin that Roman schoolmasters tried to correct.

        Losses also tend to be made good. When *you* displaced *thou*, English gave up a handy distinction between singular and plural; speakers have since supplied *y'all*, *youse* and *you guys*. Why, then, does decline feel so obvious? Partly because we compare the edited books of the past with the casual chatter of the present, and partly because whatever we learned at fifteen sounds like nature.

        Your colleague does have a narrower point. Shared conventions matter in a contract or a cockpit, and pupils who never learn the formal standard are at a disadvantage. That is a good reason to teach people to suit their speech to the occasion, which most teenagers already do whenever a grandparent enters the room.
