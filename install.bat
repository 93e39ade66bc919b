@echo off
rem Finds ComfyUI's Python and hands over to `sagepatch install`, with any arguments.
rem No brackets around commands, no CALL and no delayed expansion: each misreads some folder names.
setlocal DisableDelayedExpansion

rem Portable. It starts with -s, which hides the packages of other Pythons.
set "SWITCH=-s"
set "PYTHON=%~dp0..\..\..\python_embeded\python.exe"
if exist "%PYTHON%" goto found
set "SWITCH="

rem Desktop, or a virtual environment inside or beside ComfyUI.
set "PYTHON=%~dp0..\..\.venv\Scripts\python.exe"
if exist "%PYTHON%" goto found
set "PYTHON=%~dp0..\..\venv\Scripts\python.exe"
if exist "%PYTHON%" goto found
set "PYTHON=%~dp0..\..\..\.venv\Scripts\python.exe"
if exist "%PYTHON%" goto found
set "PYTHON=%~dp0..\..\..\venv\Scripts\python.exe"
if exist "%PYTHON%" goto found
set "PYTHON=%~dp0..\..\standalone-env\python.exe"
if exist "%PYTHON%" goto found
set "PYTHON=%~dp0..\..\..\standalone-env\python.exe"
if exist "%PYTHON%" goto found

rem Installed by pip, in Lib\site-packages.
if not exist "%~dp0..\..\site-packages" goto active
set "PYTHON=%~dp0..\..\..\Scripts\python.exe"
if exist "%PYTHON%" goto found
set "PYTHON=%~dp0..\..\..\python.exe"
if exist "%~dp0..\..\..\..\python_embeded" set "SWITCH=-s"
if exist "%PYTHON%" goto found

:active
set "SWITCH="
set "PYTHON=%VIRTUAL_ENV%\Scripts\python.exe"
if defined VIRTUAL_ENV if exist "%PYTHON%" goto found
set "PYTHON=%CONDA_PREFIX%\python.exe"
if defined CONDA_PREFIX if exist "%PYTHON%" goto found

echo ComfyUI's Python was not found. Move this folder into ComfyUI\custom_nodes,
echo or run this with the Python that starts ComfyUI:
echo     python "%~dp0__init__.py" install
set "STATUS=1"
goto end

:found
"%PYTHON%" %SWITCH% "%~dp0__init__.py" install %*
set "STATUS=%ERRORLEVEL%"

:end
rem A double click passes no arguments, and its window would close before it is read.
if "%~1"=="" pause
exit /b %STATUS%
