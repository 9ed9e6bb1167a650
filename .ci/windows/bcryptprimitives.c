/* Rust's standard library, and so cramjam, needs this part of Windows 10. Wine 8 lacks it. */
unsigned char SystemFunction036(void *bytes, unsigned size); /* RtlGenRandom */

__declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long size) { return SystemFunction036(bytes, size); }

int DllMainCRTStartup(void) { return 1; }
