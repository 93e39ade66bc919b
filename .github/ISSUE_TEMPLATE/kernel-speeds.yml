name: Kernel speeds on my card
description: Send the table of attention kernels from your graphics card, so that they can be tuned for it.
title: "Kernel speeds: "
body:
  - type: markdown
    attributes:
      value: |
        Close ComfyUI and anything else that uses the card. Then run this in the SagePatch folder, with ComfyUI's Python:

        ```
        python __init__.py bench --table attention --cases sdxl flux-1024 wan-480p
        ```

        In a portable ComfyUI, run this from its top folder:

        ```
        python_embeded\python.exe -s ComfyUI\custom_nodes\SagePatch\__init__.py bench --table attention --cases sdxl flux-1024 wan-480p
        ```

        It takes a few minutes and downloads nothing. Without a terminal: open the SagePatch tab in ComfyUI's sidebar while
        nothing is rendering, and press **Copy**. That report holds a shorter table.
  - type: textarea
    id: table
    attributes:
      label: The table
      description: Paste all that was printed or copied. It names the card and the versions.
      render: text
    validations:
      required: true
  - type: input
    id: card
    attributes:
      label: Anything unusual about the card
      description: A laptop, a power limit, an undervolt, or a screen that it also drives.
