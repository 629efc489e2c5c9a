  <Style>
    .bfal:has(.bfal-lineup) { --bfal-side: 33%; --bfal-question: "Which of these is the same category?"; }
    .bfal:has(.bfal-lineup) .bfal-side:last-child, .bfal:has(.bfal-lineup) .lsf-choice:has([name=Yes]) { display: none; }
    .bfal:has(.bfal-lineup) .bfal-answers { position: relative; grid-area: 2 / 2 / 4 / 3; padding-bottom: 60px; }
    .bfal:has(.bfal-lineup) .lsf-choice:has([name=No]) { position: absolute; right: 50%; bottom: 0; }
    .bfal:has(.bfal-lineup) .lsf-choice:has([name^=Not]) { position: absolute; bottom: 0; left: 50%; }
    .bfal:has(.bfal-lineup) label:has([name=No]) .ant-radio + span { font-size: 0; }
    .bfal:has(.bfal-lineup) label:has([name=No]) .ant-radio + span::before { content: "None of these"; font-size: 20px; }
  </Style>
